//! The launcher's environment as a value, so that planning can be tested without touching the process's.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};

#[derive(Clone, Debug, Default)]
pub struct Environment(Vec<(OsString, OsString)>);

impl Environment {
    pub fn current() -> Self {
        std::env::vars_os().collect()
    }

    /// An empty variable counts as unset, as it does for most shell scripts.
    pub fn get(&self, name: &str) -> Option<&OsStr> {
        self.iter().find(|(key, value)| *key == name && !value.is_empty()).map(|(_, value)| value)
    }

    pub fn text(&self, name: &str) -> Option<Cow<'_, str>> {
        self.get(name).map(OsStr::to_string_lossy)
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn has_prefix(&self, prefix: &str) -> bool {
        self.iter().any(|(name, _)| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.0.iter().map(|(name, value)| (name.as_os_str(), value.as_os_str()))
    }
}

impl<T: Into<OsString>> FromIterator<(T, T)> for Environment {
    fn from_iter<I: IntoIterator<Item = (T, T)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}
