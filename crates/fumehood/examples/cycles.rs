//! For each number on standard input, creates that many sandboxes at once, runs `true` in each and destroys
//! it, and prints the seconds taken. `make bench` drives this.

use std::time::Instant;

use fumehood::Sandbox;
use tokio::task::JoinSet;

async fn cycle() -> fumehood::Result<bool> {
    let sandbox = Sandbox::new().await?;
    let output = sandbox.command("/bin/true").output().await?;
    sandbox.destroy().await.map(|()| output.success())
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    for line in std::io::stdin().lines() {
        let (count, start) = (line?.parse()?, Instant::now());
        for succeeded in (0..count).map(|_: u32| cycle()).collect::<JoinSet<_>>().join_all().await {
            succeeded?.then_some(()).ok_or("`true` failed")?;
        }
        println!("{}", start.elapsed().as_secs_f64());
    }
    Ok(())
}
