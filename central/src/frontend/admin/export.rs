//! The admin API's `export`: streams one month's rows from the ledgers.
//!
//! A thread of its own reads the store a page at a time, and waits while the client does. If it fails
//! after the first row, the response is broken off without its proper end, so that no client can take
//! a part for the whole.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http_body_util::Either;
use hyper::Response;
use hyper::body::{Body, Bytes, Frame};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use levee::account::AccountId;
use tokio::sync::Semaphore;
use tokio::sync::mpsc::{self, Receiver, Sender};

use super::{HttpResponse, failure};
use crate::StoreError;
use crate::frontend::service::Service;
use crate::usage::{Month, UsageRow};

/// Each export keeps a core busy, which decisions need more.
static RUNNING: Semaphore = Semaphore::const_new(2);
const CHUNK_BYTES: usize = 64 << 10;
const CHUNKS_AHEAD: usize = 4;
/// A client that reads nothing for this long loses its turn.
const CLIENT_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Csv,
    Json,
}

enum Piece {
    Chunk(Bytes),
    End,
    Failed(StoreError),
}

pub struct ExportBody {
    /// The piece that was awaited before the response began.
    first: Option<Piece>,
    rest: Receiver<Piece>,
}

impl Body for ExportBody {
    type Data = Bytes;
    type Error = &'static str;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let piece = match self.first.take() {
            None => ready!(self.rest.poll_recv(context)),
            first => first,
        };
        Poll::Ready(match piece {
            Some(Piece::Chunk(bytes)) => Some(Ok(Frame::data(bytes))),
            Some(Piece::End) => None,
            Some(Piece::Failed(_)) | None => Some(Err("the export was broken off")),
        })
    }
}

pub(super) async fn respond(
    service: Arc<Service>,
    period: Option<String>,
    format: Option<String>,
) -> HttpResponse {
    let month: Month = match period.unwrap_or_default().parse() {
        Ok(month) => month,
        Err(problem) => return failure(400, problem),
    };
    let (format, content_type) = match format.as_deref() {
        None | Some("csv") => (Format::Csv, "text/csv; charset=utf-8"),
        Some("json") => (Format::Json, "application/json"),
        Some(_) => return failure(400, "the format must be csv or json"),
    };
    let Ok(turn) = RUNNING.try_acquire() else {
        return failure(429, "two exports are running already; try again when one has ended");
    };
    let (sender, mut rest) = mpsc::channel(CHUNKS_AHEAD);
    tokio::spawn(async move {
        let work = async move |service: &Service| {
            let last = match send_rows(service, month, format, &sender).await {
                Ok(()) => Piece::End,
                Err(Stop::ClientLeft) => return,
                Err(Stop::Store(error)) => {
                    log::error!("the export of {month} has failed: {error}");
                    Piece::Failed(error)
                }
            };
            drop(turn);
            let _ = sender.send_timeout(last, CLIENT_PATIENCE).await;
        };
        service.off_thread(work).await
    });
    let first = rest.recv().await;
    if let Some(Piece::Failed(error)) = &first {
        return failure(503, &error.to_string());
    }
    let mut response = Response::new(Either::Right(ExportBody { first, rest }));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// Why an export ends early.
enum Stop {
    ClientLeft,
    Store(StoreError),
}

impl From<StoreError> for Stop {
    fn from(error: StoreError) -> Stop {
        Stop::Store(error)
    }
}

async fn send_rows(
    service: &Service,
    month: Month,
    format: Format,
    sender: &Sender<Piece>,
) -> Result<(), Stop> {
    let send = async |text: String| {
        let sent = sender.send_timeout(Piece::Chunk(text.into()), CLIENT_PATIENCE).await;
        sent.map_err(|_| Stop::ClientLeft)
    };
    service.take_over_usage().await?;
    let backend = service.limiter().backend();
    backend.settle_ledgers().await?;
    let (directory, now, mut scan) = (service.directory(), service.now(), backend.scan_ledgers());
    let mut text = String::from(if format == Format::Csv { UsageRow::CSV_HEADER } else { "[" });
    let mut separator = "\n";
    while let Some(page) = scan.next_page().await? {
        for (key, ledger) in &page {
            for period in ledger.periods(now).filter(|period| month.has(period)) {
                let id = AccountId(key.subject);
                let name = (ledger.account_name().map(String::from))
                    .or_else(|| Some(directory.holder(id)?.0.into()))
                    .unwrap_or_else(|| UsageRow::nameless(id));
                let row = UsageRow::new(&name, ledger, period);
                if format == Format::Csv {
                    row.write_csv(&mut text);
                } else {
                    text += std::mem::replace(&mut separator, ",\n");
                    text += &serde_json::to_string(&row).expect("a row can always be encoded");
                }
            }
            if text.len() >= CHUNK_BYTES {
                send(std::mem::take(&mut text)).await?;
            }
        }
        if sender.is_closed() {
            return Err(Stop::ClientLeft);
        }
    }
    if format == Format::Json {
        text += "\n]\n";
    }
    send(text).await
}
