//! Sets of records on the embedded backend.

use std::path::Path;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use levee::{Millis, Timestamp};
use levee_central::backend::{Backend, Embedded, RecordSet, SetEdit, SetRecord, change_set};
use levee_central::{Store, StoreError};
use tempfile::TempDir;

const NOW: Timestamp = Timestamp(1_798_761_600_000);

fn at_once<T>(future: impl Future<Output = Result<T, StoreError>>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result.unwrap(),
        Poll::Pending => panic!("the embedded backend should need no runtime"),
    }
}

fn open(folder: &Path) -> Embedded {
    Embedded::new(Store::open(folder, 1).unwrap())
}

fn edit(backend: &Embedded, name: &str, remove: &[u64], put: &[(u64, &str)]) -> u64 {
    let put = put.iter().map(|(id, text)| SetRecord::new(*id, NOW + Millis::HOUR, text));
    let edit = SetEdit { remove: remove.into(), put: put.collect() };
    at_once(change_set(backend, name, NOW, |_| Ok((edit.clone(), ())))).0.version()
}

fn texts(backend: &Embedded, name: &str, now: Timestamp) -> Vec<String> {
    at_once(backend.read_set(name)).live(now).map(|record| record.content().unwrap()).collect()
}

#[test]
fn sets_survive_a_crash_and_a_stop_until_their_records_expire() {
    let folder = TempDir::new().unwrap();
    let backend = open(folder.path());
    edit(&backend, "first", &[], &[(2, "b"), (1, "a"), (3, "c")]);
    edit(&backend, "second", &[], &[(1, "other")]);
    let version = edit(&backend, "first", &[1], &[(3, "new")]);
    drop(backend);
    for _after_a_crash_and_then_a_stop in 0..2 {
        let backend = open(folder.path());
        assert_eq!(texts(&backend, "first", NOW), ["b", "new"]);
        assert_eq!(texts(&backend, "second", NOW), ["other"]);
        assert_eq!(at_once(backend.read_set("first")).version(), version);
        assert!(texts(&backend, "first", NOW + Millis::HOUR).is_empty());
        backend.close().unwrap();
    }
}

#[test]
fn changes_made_at_once_and_during_a_rewrite_are_all_kept() {
    let folder = TempDir::new().unwrap();
    let backend = open(folder.path());
    let append = |set: &RecordSet| {
        let record = SetRecord::new(set.live(NOW).count() as u64, NOW + Millis::HOUR, &"next");
        Ok((SetEdit { remove: Vec::new(), put: vec![record] }, ()))
    };
    std::thread::scope(|threads| {
        let work = || (0..30).for_each(|_| drop(at_once(change_set(&backend, "log", NOW, append))));
        let writers = [(); 3].map(|()| threads.spawn(work));
        while writers.iter().any(|writer| !writer.is_finished()) {
            backend.close().unwrap();
        }
    });
    drop(backend);
    assert_eq!(texts(&open(folder.path()), "log", NOW).len(), 90);
}

#[test]
fn the_same_change_in_two_stores_gives_different_versions() {
    let [first, second] = [10, 20]
        .map(|random| edit(&Embedded::new(Store::in_memory(random)), "set", &[], &[(1, "a")]));
    assert_ne!(first, second);
}
