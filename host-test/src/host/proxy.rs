//! One Envoy process: a main thread, its workers, and what they share.

use std::cell::RefCell;
use std::rc::Rc;

use super::process::{Clock, Process};
use super::{Program, Vm};
use crate::{Rejected, Setup};

pub struct Proxy {
    pub process: Rc<RefCell<Process>>,
    /// The workers and then the main thread, which is configured like them and serves nothing.
    pub threads: Vec<Rc<RefCell<Vm>>>,
    program: Program,
    clock: Rc<Clock>,
}

impl Proxy {
    pub fn new(program: Program, clock: Rc<Clock>, setup: &Setup, seed: u64) -> Proxy {
        let mut process = Process::new(setup.host, seed);
        process.swap_conflicts = setup.swap_conflicts;
        process.fetches_rules = setup.fetches_rules;
        process.holds_headers = setup.holds_headers;
        if setup.holds_headers {
            process.environment.extend(b"LEVEE_HOLDS_HEADERS=1\0");
        }
        process.environment.extend(
            setup.token.iter().flat_map(|token| format!("LEVEE_TOKEN={token}\0").into_bytes()),
        );
        let mut proxy =
            Proxy { process: Rc::new(RefCell::new(process)), threads: Vec::new(), program, clock };
        proxy.threads =
            (0..=setup.workers).map(|_| Rc::new(RefCell::new(proxy.new_vm()))).collect();
        proxy
    }

    /// Tries `policy` on a throwaway VM, whose writes persist, and then gives it to every thread.
    pub fn configure(&self, policy: &[u8]) -> Result<(), Rejected> {
        let host = self.process.borrow().host;
        if let Some(name) = host
            .required_exports()
            .iter()
            .find(|name| self.program.0.module().get_export(name).is_none())
        {
            return Err(Rejected(format!("the module does not export {name}")));
        }
        let policy = Rc::from(policy);
        let (logged, swap_conflicts) = {
            let mut process = self.process.borrow_mut();
            (process.logs.len(), std::mem::take(&mut process.swap_conflicts))
        };
        let accepted = self.new_vm().configure(&policy)
            && self.threads.iter().rev().all(|vm| vm.borrow_mut().configure(&policy));
        let mut process = self.process.borrow_mut();
        process.swap_conflicts = swap_conflicts;
        if accepted { Ok(()) } else { Err(Rejected(process.logs[logged..].join("\n"))) }
    }

    /// Gives a worker a new VM, as Envoy does after a trap, and returns the old one.
    pub fn rebuild(&mut self, worker: usize, policy: &[u8]) -> Rc<RefCell<Vm>> {
        let mut vm = self.new_vm();
        let swap_conflicts = std::mem::take(&mut self.process.borrow_mut().swap_conflicts);
        assert!(vm.configure(&Rc::from(policy)), "the file was accepted before");
        self.process.borrow_mut().swap_conflicts = swap_conflicts;
        std::mem::replace(&mut self.threads[worker], Rc::new(RefCell::new(vm)))
    }

    fn new_vm(&self) -> Vm {
        Vm::new(&self.program, Rc::clone(&self.process), Rc::clone(&self.clock))
    }
}
