//! Where the caller's own pip and uv get packages from.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// `build.py` makes sense of these, with the parser that pip itself uses.
#[derive(Debug, Serialize)]
pub(super) struct IndexSettings {
    variables: BTreeMap<&'static str, String>,
    /// The text of each `pip.conf`. A later one overrides an earlier one.
    pip: Vec<String>,
    /// The main index and the others, from `uv.toml`.
    uv: (Option<String>, Vec<String>),
}

const VARIABLES: [&str; 7] = [
    "UV_DEFAULT_INDEX",
    "UV_INDEX_URL",
    "UV_INDEX",
    "UV_EXTRA_INDEX_URL",
    "PIP_INDEX_URL",
    "PIP_EXTRA_INDEX_URL",
    "PIP_TRUSTED_HOST",
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct UvSettings {
    index_url: Option<String>,
    extra_index_url: Vec<String>,
    index: Vec<UvIndex>,
    pip: Option<Box<UvSettings>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct UvIndex {
    url: String,
    default: bool,
    explicit: bool,
}

fn text(path: PathBuf) -> Option<String> {
    Some(encoding_rs::UTF_8.decode(&std::fs::read(path).ok()?).0.into_owned())
}

impl IndexSettings {
    /// Only the user's and the system's files are read. One in a project could be a guest's.
    pub(super) fn read() -> Self {
        let variables =
            VARIABLES.into_iter().filter_map(|name| Some((name, std::env::var(name).ok()?))).collect();
        let user = |file: &str| dirs::config_dir().map(|folder| folder.join(file));
        let legacy = dirs::home_dir().map(|home| home.join(".pip/pip.conf"));
        let named = |variable| std::env::var_os(variable).map(PathBuf::from);
        let pip = [
            Some("/etc/xdg/pip/pip.conf".into()),
            Some("/etc/pip.conf".into()),
            legacy,
            user("pip/pip.conf"),
            named("PIP_CONFIG_FILE"),
        ];
        let uv = [named("UV_CONFIG_FILE"), user("uv/uv.toml"), Some("/etc/uv/uv.toml".into())]
            .into_iter()
            .flatten()
            .find_map(text);
        let uv: UvSettings = uv.and_then(|text| toml::from_str(&text).ok()).unwrap_or_default();
        let (main, others): (Vec<_>, Vec<_>) =
            uv.index.into_iter().filter(|index| !index.explicit).partition(|index| index.default);
        let main = uv
            .pip
            .and_then(|pip| pip.index_url)
            .or(main.into_iter().map(|index| index.url).next())
            .or(uv.index_url);
        let others = others.into_iter().map(|index| index.url).chain(uv.extra_index_url).collect();
        Self { variables, pip: pip.into_iter().flatten().filter_map(text).collect(), uv: (main, others) }
    }
}
