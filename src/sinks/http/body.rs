//! A request's body. That of a large record is made piece by piece as it is sent, so that it takes no memory.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use aws_sigv4::http_request::SignableBody;
use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::{Frame, SizeHint};
use sha2::{Digest, Sha256};

type Pieces = Box<dyn Iterator<Item = Bytes> + Send + Sync>;

pub(super) enum Content {
    Whole(Bytes),
    /// Each call gives the same pieces. They are gone through once more for their length, and once for a signature.
    Streamed(Box<dyn Fn() -> Pieces + Send + Sync>),
}

pub(super) type RequestBody = Either<Full<Bytes>, StreamedBody>;

impl Content {
    pub fn streamed<I>(pieces: impl Fn() -> I + Send + Sync + 'static) -> Self
    where
        I: Iterator<Item = Bytes> + Send + Sync + 'static,
    {
        Self::Streamed(Box::new(move || Box::new(pieces())))
    }

    pub fn signable(&self) -> SignableBody<'_> {
        match self {
            Self::Whole(bytes) => SignableBody::Bytes(bytes),
            Self::Streamed(pieces) => {
                SignableBody::Precomputed(hex::encode(pieces().fold(Sha256::new(), Digest::chain_update).finalize()))
            }
        }
    }

    pub fn into_body(self) -> RequestBody {
        match self {
            Self::Whole(bytes) => Either::Left(Full::new(bytes)),
            Self::Streamed(pieces) => Either::Right(StreamedBody {
                bytes_left: pieces().map(|piece| piece.len() as u64).sum(),
                pieces: pieces(),
            }),
        }
    }
}

pub(super) struct StreamedBody {
    pieces: Pieces,
    bytes_left: u64,
}

impl hyper::body::Body for StreamedBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let piece = self.pieces.next();
        self.bytes_left -= piece.as_ref().map_or(0, |piece| piece.len() as u64);
        Poll::Ready(piece.map(|piece| Ok(Frame::data(piece))))
    }

    /// An exact size gives the request a `Content-Length`, as every other has.
    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.bytes_left)
    }
}
