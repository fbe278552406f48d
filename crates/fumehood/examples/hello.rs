//! Runs a command, a script and two cells in one sandbox. Any executor will do.

use std::time::Duration;

use fumehood::{ByteSize, Sandbox, SandboxConfig};

fn main() -> fumehood::Result<()> {
    futures_lite::future::block_on(async {
        let config = SandboxConfig::builder().memory(ByteSize::mib(512)).timeout(Duration::from_secs(10));
        let sandbox = Sandbox::with_config(config.build()?).await?;

        sandbox.write_file("numbers.txt", "3\n1\n2\n").await?;
        let sorted = sandbox.command("sort").arg("numbers.txt").output().await?;
        print!("{}", sorted.stdout_text());

        let script = sandbox.run_python("print(sum(map(int, open('numbers.txt'))))").await?;
        print!("{}", script.stdout_text());

        sandbox.execute("x = 6").await?;
        println!("{}", sandbox.execute("x * 7").await?.return_value.unwrap_or_default());
        Ok(())
    })
}
