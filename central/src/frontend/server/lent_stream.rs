//! Lends a connection's stream to hyper, and gets it back still open once hyper is done with it.

use std::io::{IoSlice, Result};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::locked;

pub struct LentStream<S>(Arc<Mutex<S>>);

impl<S> LentStream<S> {
    /// Also returns a function that gives the stream back, if the loan has been dropped.
    pub fn new(stream: S) -> (LentStream<S>, impl FnOnce() -> Option<S>) {
        let shared = Arc::new(Mutex::new(stream));
        (LentStream(Arc::clone(&shared)), || Arc::into_inner(shared)?.into_inner().ok())
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for LentStream<S> {
    fn poll_read(self: Pin<&mut Self>, task: &mut Context, to: &mut ReadBuf) -> Poll<Result<()>> {
        Pin::new(&mut *locked(&self.0)).poll_read(task, to)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for LentStream<S> {
    fn poll_write(self: Pin<&mut Self>, task: &mut Context, bytes: &[u8]) -> Poll<Result<usize>> {
        Pin::new(&mut *locked(&self.0)).poll_write(task, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        task: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<Result<usize>> {
        Pin::new(&mut *locked(&self.0)).poll_write_vectored(task, slices)
    }

    fn is_write_vectored(&self) -> bool {
        locked(&self.0).is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, task: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut *locked(&self.0)).poll_flush(task)
    }

    /// Closing the stream is left to its owner.
    fn poll_shutdown(self: Pin<&mut Self>, task: &mut Context) -> Poll<Result<()>> {
        self.poll_flush(task)
    }
}
