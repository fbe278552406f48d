//! Maps each call onto [`Sandbox`]. A sandbox, and work in it, goes by the id of the call that started it,
//! so a client can clean up after a call whose answer it never waited for.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fumehood::{
    AllowList, Command, ErrorKind, HostPattern, Sandbox, SandboxConfigBuilder, SandboxConfigData, Stdio,
    TimeLimit, ToolFormat,
};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::callbacks::{Callbacks, Policy, ToolSpec};
use super::frame::Frame;
use super::reply::{self, Name, Result, failure};
use super::streams::Work;

#[derive(Deserialize)]
#[serde(tag = "method", rename_all = "snake_case")]
enum Method {
    Execute {
        language: String,
        interpreter: String,
        timeout: Option<TimeLimit>,
        streamed: bool,
    },
    Run(Invocation),
    Spawn(Invocation),
    Next {
        work: u64,
    },
    Wait {
        work: u64,
        close_stdin: bool,
    },
    Write {
        work: u64,
    },
    CloseStdin {
        work: u64,
    },
    Signal {
        work: u64,
        signal: Option<i32>,
    },
    Resize {
        work: u64,
        rows: u16,
        columns: u16,
    },
    Release {
        work: u64,
        kill: bool,
    },
    Expose {
        port: u16,
    },
    /// Without hosts, the client's own function decides.
    SetAllowHosts {
        hosts: Option<Vec<HostPattern>>,
    },
    NextQuestion,
    Answer {
        question: u64,
        error: Option<String>,
    },
    Interrupt,
    Reset,
    ReadFile {
        path: Name,
    },
    WriteFile {
        path: Name,
    },
    MakeDir {
        path: Name,
    },
    ListDir {
        path: Name,
    },
    Stat {
        path: Name,
    },
    Remove {
        path: Name,
    },
    Rename {
        path: Name,
        to: Name,
    },
    Upload {
        host_path: Name,
        path: Name,
    },
    Download {
        path: Name,
        host_path: Name,
    },
    ToolDefinitions {
        format: ToolFormat,
    },
    CallTool {
        name: String,
    },
}

#[derive(Deserialize)]
struct Invocation {
    /// Either this, or a program and its arguments.
    script: Option<String>,
    program: Option<String>,
    args: Vec<Name>,
    cwd: Option<Name>,
    env: BTreeMap<String, String>,
    timeout: Option<TimeLimit>,
    /// Whether the body is standard input.
    input: bool,
    terminal: Option<(u16, u16)>,
    /// Whether the client reads all output from the start.
    followed: bool,
}

/// The client's own code.
#[derive(Deserialize)]
struct Hooks {
    tools: Vec<ToolSpec>,
    /// Whether it has a function for the network policy.
    policy: bool,
}

struct Open {
    sandbox: Sandbox<Option<Policy>>,
    callbacks: Arc<Callbacks>,
    work: Mutex<HashMap<u64, Arc<Work>>>,
}

#[derive(Default)]
pub(super) struct Sandboxes(Mutex<HashMap<u64, Arc<Open>>>);

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn parse<T: DeserializeOwned>(value: Value) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let step = Some(error.path().to_string())
            .filter(|path| path != ".")
            .map_or("use these arguments".into(), |path| format!("set {path}"));
        failure(ErrorKind::Config, &step, error.into_inner(), "correct the argument")
    })
}

fn closed<T>() -> Result<T> {
    Err(failure(ErrorKind::Closed, "use the sandbox", "it has been closed", "start a new sandbox"))
}

impl Sandboxes {
    pub(super) async fn answer(&self, id: u64, Frame { mut head, body }: Frame) -> Result {
        let key = head["sandbox"].as_u64().unwrap_or_default();
        match head["method"].as_str() {
            Some("create") => {
                self.create(id, parse(head["settings"].take())?, parse(head["hooks"].take())?, body).await
            }
            Some("destroy") => {
                let open = lock(&self.0).remove(&key);
                if let Some(open) = open {
                    open.callbacks.close();
                    open.sandbox.destroy().await?;
                }
                Ok(Value::Null.into())
            }
            _ => {
                let open = lock(&self.0).get(&key).cloned().map_or_else(closed, Ok)?;
                open.answer(id, parse(head)?, body).await
            }
        }
    }

    async fn create(
        &self,
        id: u64,
        settings: SandboxConfigData,
        Hooks { tools, policy }: Hooks,
        namespace: Vec<u8>,
    ) -> Result {
        let callbacks = Callbacks::new();
        let builder = tools
            .into_iter()
            .fold(SandboxConfigBuilder::from(settings), |builder, tool| builder.tool(callbacks.tool(tool)));
        let builder = if namespace.is_empty() { builder } else { builder.namespace(namespace) };
        let builder = builder.network(policy.then(|| callbacks.policy()));
        let sandbox = Sandbox::with_config(builder.build()?).await?;
        let facts = json!({
            "id": sandbox.id(), "proxy_url": sandbox.proxy_url(),
            "enforced": sandbox.enforced(), "warnings": sandbox.warnings(),
            "workspace": Name::of(sandbox.working_dir()), "guest_workspace": Name::of(sandbox.guest_working_dir()),
        });
        lock(&self.0).insert(id, Arc::new(Open { sandbox, callbacks, work: Mutex::default() }));
        Ok(facts.into())
    }
}

impl Open {
    fn work(&self, id: u64) -> Result<Arc<Work>> {
        lock(&self.work).get(&id).cloned().map_or_else(closed, Ok)
    }

    fn keep(&self, id: u64, work: Work) {
        lock(&self.work).insert(id, Arc::new(work));
    }

    async fn answer(&self, id: u64, call: Method, body: Vec<u8>) -> Result {
        let sandbox = &self.sandbox;
        match call {
            Method::Execute { language, interpreter, timeout, streamed } => {
                let cell = sandbox
                    .cell(String::from_utf8_lossy(&body))
                    .language(language.parse()?)
                    .interpreter(interpreter);
                let cell = cell.timeout(timeout.unwrap_or(sandbox.config().timeout()));
                if !streamed {
                    return Ok(reply::output(cell.run().await?));
                }
                self.keep(id, Work::cell(cell.start()?));
            }
            Method::Run(invocation) => {
                return Ok(reply::output(invocation.command(sandbox, body).output().await?));
            }
            Method::Spawn(invocation) => {
                // A followed command is a `run` with a listener, and has that call's defaults.
                let (followed, timeout) =
                    (invocation.followed, invocation.timeout.unwrap_or(sandbox.config().timeout()));
                let command = invocation.command(sandbox, body);
                let command = if followed { command.timeout(timeout) } else { command.stdin(Stdio::Piped) };
                self.keep(id, Work::command(command.spawn().await?, followed));
            }
            Method::Next { work } => return Ok(self.work(work)?.next().await),
            Method::Wait { work, close_stdin } => {
                let work = self.work(work)?;
                if close_stdin && let Ok(mut stdin) = work.stdin.try_lock() {
                    stdin.take();
                }
                return work.wait().await;
            }
            Method::Write { work } => {
                let shut = || {
                    failure(
                        ErrorKind::Config,
                        "write to the process",
                        "its standard input is closed",
                        "write before waiting",
                    )
                };
                self.work(work)?.stdin.lock().await.as_mut().ok_or_else(shut)?.write(body).await?;
            }
            Method::CloseStdin { work } => _ = self.work(work)?.stdin.lock().await.take(),
            Method::Signal { work, signal } => {
                self.work(work)?
                    .handle
                    .iter()
                    .for_each(|handle| signal.map_or_else(|| handle.kill(), |signal| handle.signal(signal)));
            }
            Method::Resize { work, rows, columns } => {
                self.work(work)?.handle.iter().for_each(|handle| handle.resize(rows, columns))
            }
            Method::Release { work, kill } => {
                let released = lock(&self.work).remove(&work);
                released
                    .iter()
                    .filter(|_| kill)
                    .flat_map(|work| &work.handle)
                    .for_each(|handle| handle.kill());
            }
            Method::Expose { port } => return Ok(json!(sandbox.expose(port).await?.port()).into()),
            Method::SetAllowHosts { hosts: Some(hosts) } => {
                sandbox.set_network_policy(AllowList::from_iter(hosts)).await?
            }
            Method::SetAllowHosts { hosts: None } => {
                sandbox.set_network_policy(self.callbacks.policy()).await?
            }
            Method::NextQuestion => return Ok(self.callbacks.next().await.into()),
            Method::Answer { question, error } => {
                let result = || {
                    serde_json::from_slice(&body).map_err(|error| format!("the result is not JSON: {error}"))
                };
                self.callbacks.answer(question, error.map_or_else(result, Err));
            }
            Method::Interrupt => sandbox.interrupt(),
            Method::Reset => sandbox.reset().await?,
            Method::ReadFile { path } => {
                return Ok(Frame { head: Value::Null, body: sandbox.read_file(path.path()).await? });
            }
            Method::WriteFile { path } => sandbox.write_file(path.path(), body).await?,
            Method::MakeDir { path } => sandbox.create_dir(path.path()).await?,
            Method::ListDir { path } => {
                return Ok(sandbox
                    .list_dir(path.path())
                    .await?
                    .iter()
                    .map(reply::file)
                    .collect::<Value>()
                    .into());
            }
            Method::Stat { path } => return Ok(reply::file(&sandbox.stat(path.path()).await?).into()),
            Method::Remove { path } => sandbox.remove(path.path()).await?,
            Method::Rename { path, to } => sandbox.rename(path.path(), to.path()).await?,
            Method::Upload { host_path, path } => {
                return Ok(reply::transfer(&sandbox.upload(host_path.path(), path.path()).await?).into());
            }
            Method::Download { path, host_path } => {
                return Ok(reply::transfer(&sandbox.download(path.path(), host_path.path()).await?).into());
            }
            Method::ToolDefinitions { format } => {
                return Ok(sandbox
                    .model_tools()
                    .iter()
                    .map(|tool| json!(tool.definition(format)))
                    .collect::<Value>()
                    .into());
            }
            Method::CallTool { name } => {
                return Ok(json!(sandbox.call_tool(&name, &String::from_utf8_lossy(&body)).await?).into());
            }
        }
        Ok(Value::Null.into())
    }
}

impl Invocation {
    fn command(self, sandbox: &Sandbox<Option<Policy>>, input: Vec<u8>) -> Command<'_> {
        let command = self.script.map_or_else(
            || sandbox.command(self.program.unwrap_or_default()),
            |script| sandbox.shell(script),
        );
        let mut command = command.args(self.args.into_iter().map(Name::path)).envs(self.env);
        if let Some(cwd) = self.cwd {
            command = command.current_dir(cwd.path());
        }
        if let Some(timeout) = self.timeout {
            command = command.timeout(timeout);
        }
        if let Some((rows, columns)) = self.terminal {
            command = command.terminal(rows, columns);
        }
        if self.input { command.input(input) } else { command }
    }
}
