//! The plugin's life on one thread: configuration, ticks and shutdown.

use std::cell::RefCell;
use std::rc::Rc;

use levee::Config;
use proxy_wasm::traits::{Context, HttpContext, RootContext};
use proxy_wasm::types::ContextType;

use crate::stream::Stream;
use crate::worker::Worker;

/// A reload makes a new root beside the old one, so nothing here is static.
#[derive(Default)]
pub struct Root {
    worker: Option<Rc<RefCell<Worker>>>,
}

impl Root {
    fn with_worker(&self, act: impl FnOnce(&mut Worker)) {
        if let Some(mut worker) =
            self.worker.as_ref().and_then(|worker| worker.try_borrow_mut().ok())
        {
            act(&mut worker);
        }
    }
}

impl Context for Root {
    fn on_done(&mut self) -> bool {
        self.with_worker(Worker::report);
        true
    }
}

impl RootContext for Root {
    fn on_configure(&mut self, _: usize) -> bool {
        let config = match Config::parse(&self.get_plugin_configuration().unwrap_or_default()) {
            Ok(config) => config,
            Err(faults) => {
                for fault in faults.to_string().lines() {
                    log::error!("levee: policy file rejected: {fault}");
                }
                return false;
            }
        };
        match Worker::start(config) {
            Ok(worker) => {
                self.with_worker(Worker::report);
                self.worker = Some(Rc::new(RefCell::new(worker)));
                true
            }
            Err(lack) => {
                log::error!("levee: cannot start, because this host has no {lack}");
                false
            }
        }
    }

    fn on_tick(&mut self) {
        self.with_worker(Worker::tick);
    }

    fn create_http_context(&self, _: u32) -> Option<Box<dyn HttpContext>> {
        Some(Box::new(Stream::new(self.worker.clone())))
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(ContextType::HttpContext)
    }
}
