//! A Python prompt. Lines are edited here, and each statement runs as a cell.

use std::io::{self, Write};

use anyhow::Result;
use fumehood::{Chunk, Output, Sandbox, Stream};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use tokio::signal::unix::{SignalKind, signal};

use crate::{report, terminal};

pub(crate) async fn run(sandbox: &Sandbox, json: bool) -> Result<u8> {
    let mut reader = Reader::new()?;
    let mut last_failure = 0;
    loop {
        let statement;
        (statement, reader) = tokio::task::spawn_blocking(|| (reader.statement(), reader)).await?;
        let Some(statement) = statement? else {
            return Ok(if reader.editor.is_some() { 0 } else { last_failure });
        };
        let is_exit = ["exit(", "quit(", "sys.exit("].iter().any(|call| statement.starts_with(call));
        let output = execute(sandbox, &statement, json).await?;
        match &output.error {
            Some(error) if error.name == "SystemExit" => return Ok(error.message.parse().unwrap_or(1)),
            None if is_exit || ["exit", "quit"].contains(&statement.trim()) => return Ok(0),
            Some(_) => last_failure = report::exit_code(&output),
            None => {}
        }
        if json { report::print_json(&output) } else { show(&output) }?;
    }
}

async fn execute(sandbox: &Sandbox, code: &str, json: bool) -> Result<Output> {
    let echo = |Chunk { stream, bytes, .. }| {
        let mut to: Box<dyn Write> =
            if stream == Stream::Stdout { Box::new(io::stdout()) } else { Box::new(io::stderr()) };
        to.write_all(&bytes).and_then(|()| to.flush()).ok();
    };
    let cell = if json { sandbox.cell(code) } else { sandbox.cell(code).on_output(echo) };
    let (mut running, mut interrupts) = (std::pin::pin!(cell.run()), signal(SignalKind::interrupt())?);
    loop {
        tokio::select! {
            output = &mut running => return Ok(output?),
            _ = interrupts.recv() => sandbox.interrupt(),
        }
    }
}

fn show(output: &Output) -> Result<()> {
    let rich = output.results.iter().filter_map(|result| result.get("text/plain"));
    for text in rich.filter(|&text| Some(text) != output.return_value.as_ref()).chain(&output.return_value) {
        report::print(&format!("{text}\n"))?;
    }
    output.error.iter().try_for_each(|error| io::stderr().write_all(error.traceback.as_bytes()))?;
    report::remarks(&serde_json::to_value(output)?);
    Ok(())
}

struct Reader {
    /// `None` when the input is not a terminal.
    editor: Option<DefaultEditor>,
    /// The line that showed the last block to have ended.
    ahead: Option<String>,
}

impl Reader {
    fn new() -> Result<Self> {
        Ok(Self { editor: terminal::is_interactive().then(DefaultEditor::new).transpose()?, ahead: None })
    }

    fn line(&mut self, prompt: &str) -> rustyline::Result<String> {
        match (self.ahead.take(), &mut self.editor) {
            (Some(line), _) => Ok(line),
            (None, Some(editor)) => {
                editor.readline(prompt).inspect(|line| _ = editor.add_history_entry(line))
            }
            (None, None) => Ok(io::stdin().lines().next().ok_or(ReadlineError::Eof)??),
        }
    }

    /// At a prompt a block ends with an empty line. In a file it may hold one, and ends where the next begins.
    fn statement(&mut self) -> Result<Option<String>> {
        let mut text = String::new();
        loop {
            let line = match self.line(if text.is_empty() { ">>> " } else { "... " }) {
                Err(ReadlineError::Interrupted) => return Ok(Some(String::new())),
                Err(ReadlineError::Eof) => return Ok(Some(text).filter(|text| !text.is_empty())),
                line => line?,
            };
            let first_word = line.split(|c: char| !c.is_alphanumeric()).next().unwrap_or_default();
            let goes_on = ["", "else", "elif", "except", "finally"].contains(&first_word)
                && !line.starts_with(['@', '(', '[', '!']);
            let is_decorated = text.lines().last().is_some_and(|last| last.starts_with('@'));
            if !text.is_empty() && !is_open(&text) && !goes_on && !is_decorated {
                self.ahead = Some(line);
                return Ok(Some(text));
            }
            text.extend([&line, "\n"]);
            let ends_block = self.editor.is_some() && line.trim().is_empty();
            if !is_open(&text) && (ends_block || !is_block(&text)) {
                return Ok(Some(text));
            }
        }
    }
}

fn is_block(text: &str) -> bool {
    let text = text.trim_start_matches('\u{feff}');
    let first_word = text.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap_or_default();
    let keywords = ["if", "for", "while", "try", "with", "def", "class", "async"];
    text.starts_with('@')
        || keywords.contains(&first_word)
        || text.lines().next().is_some_and(|line| line.trim_end().ends_with(':'))
}

/// Whether a bracket, a triple-quoted string or a backslash carries the text on to another line.
fn is_open(text: &str) -> bool {
    let (mut rest, mut depth, mut closer) = (text, 0, None);
    while let Some(c) = rest.chars().next().filter(|_| !text.starts_with('!')) {
        let mut step = c.len_utf8();
        match (closer, c) {
            (_, '\\') => step += rest[1..].chars().next().map_or(0, char::len_utf8),
            (Some("'" | "\""), '\n') => closer = None,
            (Some(quote), _) if rest.starts_with(quote) => (closer, step) = (None, quote.len()),
            (None, '\'' | '"') => {
                closer = ["'''", "\"\"\"", "'", "\""].into_iter().find(|quote| rest.starts_with(quote));
                step = closer.map_or(1, str::len);
            }
            (None, '#') => step = rest.find('\n').unwrap_or(rest.len()),
            (None, '(' | '[' | '{') => depth += 1,
            (None, ')' | ']' | '}') => depth -= 1,
            _ => {}
        }
        rest = &rest[step..];
    }
    depth > 0 || closer.is_some() || text.ends_with("\\\n")
}
