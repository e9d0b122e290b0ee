//! A rough reading of the SSH configuration files. It never yields a setting: it only shows when two
//! hosts must get the same answer from `ssh -G`, and when a host's address cannot be overridden.
//! Where it is unsure it says no.

use super::pattern;

/// Keywords that may change where, or whether, `ssh` connects.
const ROUTING: &str = "addressfamily bindaddress bindinterface canonicalizehostname controlpath hostname \
                       include port proxycommand proxyjump refuseconnection";
/// The one `Include` whose files [`Outline::connects_plainly`] expects to have been given.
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

    /// Hosts of one class get the same settings, but for their own name. `None` is a class of one.
    pub fn class(&self, host: &str) -> Option<Vec<bool>> {
        let personal = |(keyword, value): &(String, String)| {
            value.contains('%') || keyword == "hostname" || keyword == "canonicalizehostname"
        };
        let shared = !self.blocks.is_empty() && !self.lines_for(host)?.any(personal);
        shared.then(|| self.blocks.iter().map(|block| block.applies_to(host)).collect())
    }

    /// Whether `ssh` would go straight to port 22 of the host of that name.
    pub fn connects_plainly(&self, host: &str) -> bool {
        let routes = |(keyword, value): &(String, String)| {
            ROUTING.split_whitespace().any(|routing| routing == keyword) && value != USUAL_INCLUDE
        };
        self.lines_for(host).is_some_and(|mut lines| !lines.any(routes))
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
    fn anything_that_reroutes_a_host_is_noticed() {
        let files = outline("Include /etc/ssh/ssh_config.d/*.conf\nHost far\n\tproxyjump = gate\nHost *\n User a");
        assert!(files.connects_plainly("near") && !files.connects_plainly("far"));
        for text in ["Port 2222", "Include other", "Match host n1", "HOSTNAME x"] {
            assert!(!outline(text).connects_plainly("n1"), "{text}");
        }
    }
}
