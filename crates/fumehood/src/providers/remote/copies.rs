//! Snapshots, as the agent offers them. They have the same format as those of this machine's sandboxes.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use serde_json::{Value, json};
use tokio::io::{AsyncWriteExt, BufReader};

use super::lane::{Lane, Pipe, from_raw, parse, raw};
use super::link::Kind;
use super::{Remote, failed};
use crate::backend::{Copies, Frozen};
use crate::{Result, snapshot, text};

/// The guest decides how much is sent, and it takes the host's disk.
const MAX_ARCHIVE: usize = 16 << 30;

impl Remote {
    fn errand(&self, name: &str) -> io::Result<Lane> {
        let parts: Value = self.parts.iter().map(|(name, path)| json!([name, raw(path)])).collect();
        Lane::call(&self.link, name, json!({ "parts": parts }))
    }
}

#[async_trait]
impl Copies for Remote {
    async fn freeze(&self) -> Result<Frozen> {
        let hold = async {
            let lane = Lane::call(&self.link, "freeze", json!({}))?;
            lane.answer().await.map(|()| Frozen { programs: Vec::new(), _hold: Box::new(lane) })
        };
        hold.await.map_err(failed("hold the sandbox still"))
    }

    fn parts(&self) -> Vec<String> {
        self.parts.iter().map(|(name, _)| (*name).to_owned()).collect()
    }

    async fn pack(&self, archive: &File) -> Result<Vec<String>> {
        let pack = async {
            let (lane, mut size) = (self.errand("pack")?, 0);
            let mut archive = tokio::io::BufWriter::new(tokio::fs::File::from_std(archive.try_clone()?));
            loop {
                let (kind, bytes) = lane.next().await?;
                size += bytes.len().max(16);
                match kind {
                    Kind::Data if size <= MAX_ARCHIVE => archive.write_all(&bytes).await?,
                    Kind::Data => return Err(io::Error::other("its files are larger than 16G")),
                    _ => return archive.flush().await.and_then(|()| parse::<(u64, Option<String>)>(&bytes)),
                }
            }
        };
        let (count, first) = pack.await.map_err(failed("take a snapshot"))?;
        Ok(first.iter().map(|path| snapshot::left_out(count, Path::new(&from_raw(path)))).collect())
    }

    async fn unpack(&self, archive: &File) -> Result<Vec<String>> {
        let unpack = async {
            let lane = Arc::new(self.errand("unpack")?);
            let mut archive =
                BufReader::with_capacity(1 << 20, tokio::fs::File::from_std(archive.try_clone()?));
            tokio::io::copy_buf(&mut archive, &mut Pipe::for_file(lane.clone())).await?;
            lane.answer::<Vec<String>>().await
        };
        let placeless = unpack.await.map_err(failed("restore a snapshot"))?;
        Ok(placeless.iter().take(16).map(|part| snapshot::not_restored(&text::shorten(part, 100))).collect())
    }
}
