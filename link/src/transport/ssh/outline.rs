//! A rough reading of the SSH configuration files. It never yields a setting: it only shows when two
//! hosts must get the same answer from `ssh -G`, and when a host has the default settings.
//! Where it is unsure it says no.

use super::pattern;

/// Keywords that change neither where `ssh` connects, nor which keys it uses, nor whether built-in SSH will do.
const HARMLESS: &str = "addkeystoagent batchmode compression forwardx11 forwardx11timeout forwardx11trusted \
                        gssapiauthentication hashknownhosts loglevel passwordauthentication sendenv \
                        serveralivecountmax serveraliveinterval setenv stricthostkeychecking tcpkeepalive \
                        updatehostkeys user visualhostkey xauthlocation";
/// The one `Include` whose files [`Outline::has_usual_settings`] expects to have been given.
const USUAL_INCLUDE: &str = "/etc/ssh/ssh_config.d/*.conf";

#[derive(Default)]
pub struct Outline {
    blocks: Vec<Block>,
    /// There is a `Match` with conditions, or a `Host` line that we might split wrongly.
    opaque: bool,
}

struct Block {
    /// The patterns of its `Host` line.
    patterns: Vec<String>,
    /// Keywords in lower case, and their values.
    lines: Vec<(String, String)>,
}

impl Outline {
    /// An included file counts as if it applied to every host.
    pub fn add_file(&mut self, text: &str) {
        let everyone = || Block { patterns: vec!["*".into()], lines: Vec::new() };
        let mut block = everyone();
        for line in text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let separator = |c: char| c.is_whitespace() || c == '=';
            let (keyword, value) = line.split_once(separator).unwrap_or((line, ""));
            let (keyword, value) = (keyword.to_ascii_lowercase(), value.trim_start_matches(separator));
            let words = || value.split_whitespace();
            self.opaque |= keyword.contains('"');
            let next = match keyword.as_str() {
                "host" => {
                    self.opaque |= value.contains(['"', '\'', '\\', '#']);
                    Block { patterns: words().map(String::from).collect(), lines: Vec::new() }
                }
                "match" => {
                    self.opaque |= !words().all(|word| word == "all" || word == "final");
                    everyone()
                }
                _ => {
                    block.lines.push((keyword, value.into()));
                    continue;
                }
            };
            self.blocks.push(std::mem::replace(&mut block, next));
        }
        self.blocks.push(block);
    }

    pub fn mentions(&self, keyword: &str) -> bool {
        self.mentions_with(keyword, "")
    }

    /// Whether some line with `keyword` has `word` in its value.
    pub fn mentions_with(&self, keyword: &str, word: &str) -> bool {
        let mut lines = self.blocks.iter().flat_map(|block| &block.lines);
        lines.any(|(mentioned, value)| mentioned == keyword && value.contains(word))
    }

    /// Hosts of one class get the same settings, but for their own name. `None` if the host shares with no other.
    pub fn class(&self, host: &str) -> Option<Vec<bool>> {
        let personal = |(keyword, value): &(String, String)| {
            value.contains('%') || keyword == "hostname" || keyword == "canonicalizehostname"
        };
        let shared = !self.blocks.is_empty() && !self.lines_for(host)?.any(personal);
        shared.then(|| self.blocks.iter().map(|block| block.applies_to(host)).collect())
    }

    /// Whether `ssh` would go straight to port 22 of the host of that name, with its default files of keys.
    pub fn has_usual_settings(&self, host: &str) -> bool {
        let is_harmless = |(keyword, value): &(String, String)| {
            HARMLESS.split_whitespace().any(|harmless| harmless == keyword)
                || keyword == "include" && value == USUAL_INCLUDE
        };
        self.lines_for(host).is_some_and(|mut lines| lines.all(is_harmless))
    }

    fn lines_for(&self, host: &str) -> Option<impl Iterator<Item = &(String, String)>> {
        // `ssh` changes other names before or between its readings of the files.
        let plain = host.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-' | b'_'));
        let blocks = self.blocks.iter().filter(move |block| block.applies_to(host));
        (plain && !self.opaque).then(|| blocks.flat_map(|block| &block.lines))
    }
}

impl Block {
    fn applies_to(&self, host: &str) -> bool {
        pattern::list_matches(self.patterns.iter().map(String::as_str), host)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outline(text: &str) -> Outline {
        let mut outline = Outline::default();
        outline.add_file(text);
        outline
    }

    #[test]
    fn hosts_share_an_answer_only_if_the_same_lines_apply() {
        let files = outline("Host n* !n3\n User a\nHost=forge\n HostName example.org\nMatch final all\n SendEnv LANG");
        assert!(files.class("n1").is_some());
        assert_eq!(files.class("n1"), files.class("n2"));
        assert_ne!(files.class("n1"), files.class("n3"));
        assert_eq!((files.class("forge"), files.class("N1")), (None, None));
        for text in ["IdentityFile ~/%h", "Match exec true", "Host \"n 1\"", "CanonicalizeHostname yes"] {
            assert_eq!(outline(text).class("n1"), None, "{text}");
        }
    }

    #[test]
    fn anything_that_changes_a_login_is_noticed() {
        let files = outline("Include /etc/ssh/ssh_config.d/*.conf\nHost far\n\tproxyjump = gate\nHost *\n User a");
        assert!(files.has_usual_settings("near") && !files.has_usual_settings("far"));
        for text in [
            "Port 2222",
            "Include other",
            "Match host n1",
            "HOSTNAME x",
            "ForwardAgent yes",
            "UserKnownHostsFile /dev/null",
        ] {
            assert!(!outline(text).has_usual_settings("n1"), "{text}");
        }
    }
}
