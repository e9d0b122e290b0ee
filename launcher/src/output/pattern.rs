//! Hydra's `%` codes, for line prefixes and file names.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use rankrun_pmi::{NodeSet, RankSet, WorldId};

use super::ConsoleError;
use crate::job::layout::Layout;
use crate::render::words;

#[derive(Debug, Default)]
pub struct Pattern(Vec<Token>);

#[derive(Debug)]
enum Token {
    Byte(u8),
    Rank,
    World,
    Node,
    Host,
    Seconds,
    /// `[3] `, or `[1:3] ` in a spawned world. No code stands for it.
    Label,
}

/// What the codes stand for. There are several ranks only under `--fold`.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    pub world: WorldId,
    pub ranks: &'a RankSet,
    pub layout: &'a Layout,
    pub elapsed: Duration,
}

impl Pattern {
    pub fn parse(text: &OsStr) -> Result<Self, ConsoleError> {
        let mut parts = Vec::new();
        let mut rest = text.as_bytes();
        while !rest.is_empty() {
            let (part, length) = match rest {
                [b'%', b'r', ..] => (Token::Rank, 2),
                [b'%', b'g', ..] => (Token::World, 2),
                [b'%', b'p', ..] => (Token::Node, 2),
                [b'%', b'h', ..] => (Token::Host, 2),
                [b'%', b't', ..] => (Token::Seconds, 2),
                [b'%', b'%', ..] => (Token::Byte(b'%'), 2),
                [b'%', ..] => {
                    let code = String::from_utf8_lossy(rest).chars().take(2).collect();
                    return Err(ConsoleError::Pattern { pattern: text.to_string_lossy().into_owned(), code });
                }
                _ => (Token::Byte(rest[0]), 1),
            };
            parts.push(part);
            rest = &rest[length..];
        }
        Ok(Self(parts))
    }

    pub fn with_label(mut self) -> Self {
        self.0.push(Token::Label);
        self
    }

    /// Whether two ranks of one world can get different text.
    pub fn tells_ranks_apart(&self) -> bool {
        self.0.iter().any(|part| matches!(part, Token::Rank | Token::Node | Token::Host | Token::Label))
    }

    pub fn expand(&self, origin: Origin, into: &mut Vec<u8>) {
        for part in &self.0 {
            match part {
                Token::Byte(byte) => into.push(*byte),
                Token::Rank => into.extend(origin.ranks.to_string().bytes()),
                Token::World => into.extend(origin.world.to_string().bytes()),
                Token::Node => into.extend(origin.nodes().to_string().bytes()),
                Token::Host => into.extend(words::all_hosts(&origin.nodes(), origin.layout).bytes()),
                Token::Label if origin.world == WorldId(0) => into.extend(format!("[{}] ", origin.ranks).bytes()),
                Token::Label => into.extend(format!("[{}:{}] ", origin.world, origin.ranks).bytes()),
                Token::Seconds => into.extend(origin.elapsed.as_secs().to_string().bytes()),
            }
        }
    }
}

impl Origin<'_> {
    fn nodes(&self) -> NodeSet {
        self.layout.nodes_of(self.world, self.ranks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::render::samples;

    fn expand(pattern: &[u8], ranks: &str) -> Vec<u8> {
        let (ranks, layout) = (ranks.parse().unwrap(), samples::layout(4, 2));
        let origin = Origin { world: WorldId(0), ranks: &ranks, layout: &layout, elapsed: Duration::from_millis(2900) };
        let mut text = Vec::new();
        Pattern::parse(OsStr::from_bytes(pattern)).unwrap().expand(origin, &mut text);
        text
    }

    #[test]
    fn every_code_expands_and_other_bytes_stay() {
        assert_eq!(expand(b"\xff%r/%g/%p/%h/%t/%%r", "5"), b"\xff5/0/2/node3/2/%r");
        assert_eq!(expand(b"%r on %h", "0-4"), b"0-4 on node[1-3]");
    }

    #[test]
    fn an_unknown_code_is_refused() {
        let error = |text: &str| Pattern::parse(OsStr::new(text)).unwrap_err().to_string();
        insta::assert_snapshot!(error("out.%é"), @r#"the pattern "out.%é" has the unknown code "%é"; the codes are %r, %g, %p, %h, %t and %%"#);
        assert!(error("100%").contains(r#"code "%""#));
    }

    #[test]
    fn fuzz_patterns() {
        let (ranks, layout) = ("0-2".parse().unwrap(), samples::layout(2, 2));
        let origin = Origin { world: WorldId(0), ranks: &ranks, layout: &layout, elapsed: Duration::ZERO };
        rankrun_fuzz::run(["out.%r.%g-%p %h:%t%%"], |input| {
            Pattern::parse(OsStr::from_bytes(input.bytes)).inspect(|pattern| pattern.expand(origin, &mut Vec::new()))
        });
    }
}
