//! Copies between two TCP connections. Bulk data stays in the kernel.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};

const BUFFER: usize = 32 << 10;

/// Copies both ways until both have ended.
pub async fn join(mut a: TcpStream, mut b: TcpStream) -> io::Result<()> {
    let ((from_a, to_a), (from_b, to_b)) = (a.split(), b.split());
    tokio::try_join!(pump(from_a, to_b), pump(from_b, to_a)).map(drop)
}

async fn pump(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(BUFFER);
    while from.read_buf(&mut buffer).await? > 0 {
        to.write_all(&buffer).await?;
        #[cfg(target_os = "linux")]
        if buffer.len() == BUFFER {
            splice_the_rest(from.as_ref(), to.as_ref()).await?;
        }
        buffer.clear();
    }
    to.shutdown().await
}

/// A pipe takes two descriptors, so only a few directions at a time get one. For the others this does nothing.
#[cfg(target_os = "linux")]
async fn splice_the_rest(from: &TcpStream, to: &TcpStream) -> io::Result<()> {
    use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
    use tokio::io::Interest;

    const PIPE: usize = 1 << 20;
    static PIPES: tokio::sync::Semaphore = tokio::sync::Semaphore::const_new(32);
    let Ok(_place) = PIPES.try_acquire() else { return Ok(()) };
    let Ok((reader, writer)) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK) else { return Ok(()) };
    // Past a user's quota the pipe stays small, which is only slower.
    fcntl_setpipe_size(&writer, PIPE).ok();
    let flags = SpliceFlags::NONBLOCK | SpliceFlags::MOVE;
    let fill = || Ok(splice(from, None, &writer, None, PIPE, flags)?);
    while let mut held @ 1.. = from.async_io(Interest::READABLE, fill).await? {
        while held > 0 {
            held -=
                to.async_io(Interest::WRITABLE, || Ok(splice(&reader, None, to, None, held, flags)?)).await?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn bulk_data_and_a_half_close_pass_through() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let pair = async || {
            (
                TcpStream::connect(listener.local_addr().unwrap()).await.unwrap(),
                listener.accept().await.unwrap().0,
            )
        };
        let ((mut client, a), (b, mut server)) = (pair().await, pair().await);
        tokio::spawn(join(a, b));
        let (sent, mut received, mut answer) =
            ((0..251).collect::<Vec<u8>>().repeat(50_000), Vec::new(), String::new());
        let send = async { client.write_all(&sent).await.and(client.shutdown().await) };
        tokio::try_join!(send, server.read_to_end(&mut received)).unwrap();
        server.write_all(b"done").await.unwrap();
        drop(server);
        client.read_to_string(&mut answer).await.unwrap();
        assert!(received == sent && answer == "done");
    }
}
