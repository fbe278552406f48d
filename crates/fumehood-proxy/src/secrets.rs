//! Puts real values in place of placeholders on the way out, and takes them out again on the way back.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use hyper::HeaderMap;
use hyper::body::{Body, Frame, Incoming};
use hyper::header::HeaderValue;
use memchr::memmem;

use crate::HostPattern;
use crate::host::Target;

/// A value that the guest uses without ever having it.
#[derive(Clone)]
pub struct Secret {
    /// What the guest has.
    pub placeholder: String,
    /// What the hosts get. It is not empty, and is fit for a header.
    pub value: String,
    /// Those hosts.
    pub hosts: Vec<HostPattern>,
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secret").field("hosts", &self.hosts).finish_non_exhaustive()
    }
}

/// Pairs of what to find and what to put in its place.
#[derive(Clone, Default)]
pub(crate) struct Swaps(Vec<(Vec<u8>, Vec<u8>)>);

impl Swaps {
    /// From placeholder to value, for the secrets that name `target`.
    pub(crate) fn toward(secrets: &[Secret], target: &Target) -> Self {
        let named = secrets.iter().filter(|secret| secret.hosts.iter().any(|host| host.names(target)));
        Self(named.map(|secret| (secret.placeholder.clone().into(), secret.value.clone().into())).collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn apply(&self, text: &[u8]) -> Vec<u8> {
        self.0.iter().fold(text.to_vec(), |text, (from, to)| {
            let (mut swapped, mut done) = (Vec::with_capacity(text.len()), 0);
            for at in memmem::find_iter(&text, from) {
                swapped.extend_from_slice(&text[done..at]);
                swapped.extend_from_slice(to);
                done = at + from.len();
            }
            swapped.extend_from_slice(&text[done..]);
            swapped
        })
    }

    /// Swaps in every header, and inside Basic credentials. Returns the swaps that undo it.
    pub(crate) fn apply_to_headers(&self, headers: &mut HeaderMap) -> Self {
        let mut undo: Vec<_> = self.0.iter().map(|(from, to)| (to.clone(), from.clone())).collect();
        for value in headers.values_mut().filter(|_| !self.is_empty()) {
            let mut swapped = self.apply(value.as_bytes());
            if let Some(encoded) = value.as_bytes().strip_prefix(b"Basic ")
                && let Ok(credentials) = BASE64_STANDARD.decode(encoded)
                && self.apply(&credentials) != credentials
            {
                let real = BASE64_STANDARD.encode(self.apply(&credentials)).into_bytes();
                swapped = [b"Basic ", &real[..]].concat();
                undo.push((real, encoded.to_vec()));
            }
            *value = HeaderValue::from_bytes(&swapped).unwrap_or(HeaderValue::from_static(""));
        }
        Self(undo)
    }

    /// How many bytes at the end of `text` could be the start of something to swap.
    fn undecided(&self, text: &[u8]) -> usize {
        let overlap = |from: &Vec<u8>| (1..from.len()).rev().find(|&length| text.ends_with(&from[..length]));
        self.0.iter().filter_map(|(from, _)| overlap(from)).max().unwrap_or(0)
    }
}

/// Swaps in a stream. It holds back only what may be the start of a match, so events still stream.
#[derive(Default)]
struct Scrubber {
    swaps: Swaps,
    held: Vec<u8>,
}

impl Scrubber {
    fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut text = self.swaps.apply(&[&self.held, bytes].concat());
        self.held = text.split_off(text.len() - self.swaps.undecided(&text));
        text
    }
}

/// A response body without the secrets, which a host may quote in an error or an echo.
pub(crate) struct Scrubbed {
    body: Option<Incoming>,
    scrubber: Scrubber,
}

impl Scrubbed {
    pub(crate) fn new(body: Incoming, swaps: Swaps) -> Self {
        Self { body: Some(body), scrubber: Scrubber { swaps, held: Vec::new() } }
    }
}

impl Body for Scrubbed {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let bytes = match ready!(Pin::new(body).poll_frame(context)).transpose()? {
            // Trailers are dropped.
            Some(frame) => self.scrubber.push(&frame.into_data().unwrap_or_default()),
            None => {
                self.body = None;
                std::mem::take(&mut self.scrubber.held)
            }
        };
        Poll::Ready(Some(Ok(Frame::data(bytes.into()))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn a_value_is_taken_out_however_the_stream_is_split(text in "([abc]|abac){0,30}", step in 1..9usize) {
            let mut scrubber = Scrubber { swaps: Swaps(vec![(b"abac".into(), b"X".into())]), held: Vec::new() };
            let mut scrubbed: Vec<u8> = text.as_bytes().chunks(step).flat_map(|chunk| scrubber.push(chunk)).collect();
            scrubbed.extend(scrubber.held);
            assert_eq!(scrubbed, text.replace("abac", "X").into_bytes());
        }
    }
}
