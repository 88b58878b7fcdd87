//! Runs traffic through the real module, under one policy file or several side by side.

use std::collections::VecDeque;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use levee_host_test::{Harness, Response, Setup, Ticket};

use super::{Place, Traffic};

/// A request, and what became of it under each policy file.
pub struct Played<'a> {
    pub place: Place,
    pub time: Duration,
    pub responses: &'a [Response],
}

struct Open<const N: usize> {
    place: Place,
    time: Duration,
    tickets: [Ticket; N],
}

pub fn play<const N: usize>(
    setups: [Setup; N],
    traffic: &mut Traffic,
    mut visit: impl FnMut(Played) -> Result<()>,
) -> Result<()> {
    let start = UNIX_EPOCH + *traffic.period().start();
    let mut harnesses = setups
        .into_iter()
        .map(|setup| setup.clock(start).start())
        .collect::<Result<Vec<Harness>, _>>()?;
    let mut finish = |harnesses: &mut [Harness], Open { place, time, tickets }: Open<N>| {
        let responses: [Response; N] =
            std::array::from_fn(|index| harnesses[index].finish(tickets[index]));
        visit(Played { place, time, responses: &responses })
    };
    let mut open = VecDeque::new();
    traffic.for_each("Replaying", |place, record| {
        let tickets = std::array::from_fn(|index| {
            harnesses[index].advance_to(UNIX_EPOCH + record.time);
            harnesses[index].begin(record.to_request())
        });
        open.push_back(Open { place, time: record.time, tickets });
        // Each new request checks two open ones, so that one long request does not hold up the others.
        for _ in 0..2 {
            let Some(request) = open.pop_front() else { break };
            match harnesses
                .iter()
                .zip(request.tickets)
                .all(|(harness, ticket)| harness.has_answer(ticket))
            {
                true => finish(&mut harnesses, request)?,
                false => open.push_back(request),
            }
        }
        Ok(())
    })?;
    open.into_iter().try_for_each(|request| finish(&mut harnesses, request))?;
    harnesses[0].advance(Duration::from_secs(1));
    harnesses[0].logs().iter().for_each(|line| eprintln!("{line}"));
    Ok(())
}

impl super::record::Record<'_> {
    fn to_request(&self) -> levee_host_test::Request {
        let mut request = levee_host_test::Request::new(&self.method, &*self.path)
            .origin_status(self.status)
            .takes(self.duration);
        request.peer = Some(self.peer);
        if !self.host.is_empty() {
            request = request.host(&*self.host);
        }
        let request = self
            .headers
            .iter()
            .fold(request, |request, header| request.header(&header.name, &*header.value));
        let mut request = self
            .response_headers
            .iter()
            .fold(request, |request, header| request.origin_header(&header.name, &*header.value));
        if let Some(bodies) = &self.bodies {
            if let Some(body) = &bodies.request {
                request = body.sent_in(request);
            }
            if let Some(body) = &bodies.response {
                request = body.answering(request);
            }
        }
        request
    }
}
