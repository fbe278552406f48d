//! What a cell does, as the lines of JSON that the SDKs read.

use axum::body::Bytes;
use fumehood::{Output, RichResult, Stream};
use serde_json::{Map, Value, json};

/// A line that never ends is sent in pieces of about this size.
const LONGEST: usize = 64 << 10;

/// JSON with more stays text, among the extra forms. Each value takes far more memory once parsed.
const MAX_VALUES: usize = 500_000;

const FORMATS: [(&str, &str); 12] = [
    ("text/plain", "text"),
    ("text/html", "html"),
    ("text/markdown", "markdown"),
    ("image/svg+xml", "svg"),
    ("image/png", "png"),
    ("image/jpeg", "jpeg"),
    ("application/pdf", "pdf"),
    ("text/latex", "latex"),
    ("application/javascript", "javascript"),
    ("application/json", "json"),
    ("e2b/data", "data"),
    ("e2b/chart", "chart"),
];

pub(super) fn line(value: &Value) -> Bytes {
    // Python's client would take these for ends of lines.
    let text = value
        .to_string()
        .replace('\u{85}', "\\u0085")
        .replace('\u{2028}', "\\u2028")
        .replace('\u{2029}', "\\u2029");
    (text + "\n").into()
}

fn printed(stream: &str, text: &str) -> Bytes {
    line(&json!({ "type": stream, "text": text, "timestamp": jiff::Timestamp::now().as_nanosecond() as i64 }))
}

/// Holds output back until its line ends, since clients take each piece for a line.
#[derive(Default)]
pub(super) struct Unsent([Vec<u8>; 2]);

impl Unsent {
    pub(super) fn is_empty(&self) -> bool {
        self.0.iter().all(|bytes| whole_characters(bytes) == 0)
    }

    pub(super) fn add(&mut self, stream: Stream, bytes: &[u8]) -> Vec<Bytes> {
        self.0[usize::from(stream == Stream::Stderr)].extend(bytes);
        self.take(|bytes| match bytes.iter().rposition(|&byte| byte == b'\n') {
            Some(end) => end + 1,
            None if bytes.len() > LONGEST => whole_characters(bytes),
            None => 0,
        })
    }

    /// Before the end, half a character still waits for its other half.
    pub(super) fn flush(&mut self, is_end: bool) -> Vec<Bytes> {
        self.take(if is_end { <[u8]>::len } else { whole_characters })
    }

    fn take(&mut self, length: fn(&[u8]) -> usize) -> Vec<Bytes> {
        let taken = self.0.iter_mut().map(|bytes| bytes.drain(..length(bytes)).collect::<Vec<_>>());
        let taken = ["stdout", "stderr"].into_iter().zip(taken).filter(|(_, bytes)| !bytes.is_empty());
        taken.map(|(stream, bytes)| printed(stream, &String::from_utf8_lossy(&bytes))).collect()
    }
}

fn whole_characters(bytes: &[u8]) -> usize {
    bytes.len() - bytes.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len())
}

/// All that is known only at the end.
pub(super) fn outcome(output: Output) -> Vec<Bytes> {
    let Output { mut results, return_value, error, warnings, denied, .. } = output;
    // A last value with rich forms is the last result that has its text. Charts that were left open follow it.
    let main = return_value.map(|text| {
        results.iter().rposition(|result| result.get("text/plain") == Some(&text)).unwrap_or_else(|| {
            results.push([("text/plain".into(), text)].into());
            results.len() - 1
        })
    });
    let results =
        results.into_iter().enumerate().map(|(index, forms)| line(&result(forms, Some(index) == main)));
    let remarks = denied
        .iter()
        .map(|denial| format!("{}:{} was refused, because {}", denial.host, denial.port, denial.reason));
    let remarks = remarks.chain(warnings).map(|remark| printed("stderr", &format!("fumehood: {remark}\n")));
    let error = error.map(|error| line(&json!({ "type": "error", "name": error.name, "value": error.message, "traceback": error.traceback })));
    remarks.chain(results).chain(error).collect()
}

fn result(mut forms: RichResult, is_main: bool) -> Value {
    let mut fields =
        Map::from_iter([("type".into(), "result".into()), ("is_main_result".into(), is_main.into())]);
    for (mime, name) in FORMATS {
        let is_json = matches!(name, "json" | "data" | "chart");
        let is_crowded =
            |data: &String| data.bytes().filter(|byte| b",[{".contains(byte)).count() > MAX_VALUES;
        if is_json && forms.get(mime).is_some_and(is_crowded) {
            continue;
        }
        let value = forms.remove(mime).and_then(|data| match name {
            _ if is_json => serde_json::from_str(&data).ok(),
            "text" => Some(unquoted(&data).into()),
            _ => Some(data.into()),
        });
        fields.extend(value.map(|value| (name.into(), value)));
    }
    fields.extend((!forms.is_empty()).then(|| ("extra".into(), json!(forms))));
    fields.into()
}

fn unquoted(text: &str) -> &str {
    ['\'', '"'].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(text)
}

#[cfg(feature = "_fuzz")]
pub(crate) fn fuzz(input: &[u8]) {
    let (mut unsent, text) = (Unsent::default(), String::from_utf8_lossy(input));
    let mut lines: Vec<_> = input.chunks(3).flat_map(|bytes| unsent.add(Stream::Stdout, bytes)).collect();
    lines.extend(unsent.flush(true));
    let said = lines
        .iter()
        .filter_map(|line| Some(serde_json::from_slice::<Value>(line).ok()?["text"].as_str()?.to_owned()));
    assert_eq!(said.collect::<String>(), text);
    lines.push(line(&result(FORMATS.map(|(mime, _)| (mime.into(), text.to_string())).into(), true)));
    let breaks =
        |line: &Bytes| String::from_utf8_lossy(line).matches(['\n', '\r', '\u{85}', '\u{2028}']).count();
    assert!(lines.iter().all(|line| breaks(line) == 1));
}
