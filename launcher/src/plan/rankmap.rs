//! `-rankmap`: the host of each rank, as in `(vector,[0,1]x2,(2,2,4))`.

use std::ops::ControlFlow;

const MAX_DEPTH: usize = 16;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RankMapError {
    #[error("cannot be read from {0:?} on; items are HOST, (FIRST,HOSTS,EACH) and [ITEMS]xN, with counts from 1")]
    Syntax(String),
    #[error("host {index} is not in the list, whose indices end at {last}")]
    NoSuchHost { index: u64, last: usize },
}

/// Never empty, and no count in it is 0, so walking it always makes progress.
#[derive(Debug)]
pub struct RankMap(Vec<Item>);

#[derive(Debug)]
enum Item {
    Block { first: u32, hosts: u32, each: u32 },
    Repeat(RankMap, u32),
}

impl RankMap {
    /// Reads a map for a list of `hosts` hosts.
    pub fn parse(text: &str, hosts: usize) -> Result<Self, RankMapError> {
        let text = text.replace(char::is_whitespace, "");
        let rest = text.strip_prefix("(vector,").and_then(|rest| rest.strip_suffix(')')).unwrap_or(&text);
        let mut parser = Parser { rest, highest: 0 };
        let map = parser.items(0).filter(|_| parser.rest.is_empty());
        let map = map.ok_or_else(|| RankMapError::Syntax(format!("{:.20}", parser.rest)))?;
        if parser.highest >= hosts as u64 {
            return Err(RankMapError::NoSuchHost { index: parser.highest, last: hosts - 1 });
        }
        Ok(map)
    }

    /// Calls `give` with a host's index and a count, until `ranks` ranks are placed or it fails.
    pub fn deal<E>(&self, mut ranks: u32, mut give: impl FnMut(usize, u32) -> Result<(), E>) -> Result<(), E> {
        let mut visit = |host: u32, each: u32| {
            let share = each.min(ranks);
            ranks -= share;
            match give(host as usize, share) {
                Ok(()) if ranks > 0 => ControlFlow::Continue(()),
                result => ControlFlow::Break(result),
            }
        };
        loop {
            if let ControlFlow::Break(result) = self.walk(&mut visit) {
                return result;
            }
        }
    }

    fn walk<B>(&self, visit: &mut impl FnMut(u32, u32) -> ControlFlow<B>) -> ControlFlow<B> {
        self.0.iter().try_for_each(|item| match *item {
            Item::Block { first, hosts, each } => (first..first + hosts).try_for_each(|host| visit(host, each)),
            Item::Repeat(ref inner, times) => (0..times).try_for_each(|_| inner.walk(visit)),
        })
    }
}

struct Parser<'a> {
    rest: &'a str,
    /// The highest host index so far.
    highest: u64,
}

impl Parser<'_> {
    fn items(&mut self, depth: usize) -> Option<RankMap> {
        let mut items = vec![self.item(depth)?];
        while self.eat(",").is_some() {
            items.push(self.item(depth)?);
        }
        Some(RankMap(items))
    }

    fn item(&mut self, depth: usize) -> Option<Item> {
        if depth < MAX_DEPTH && self.eat("[").is_some() {
            let inner = self.items(depth + 1)?;
            return Some(Item::Repeat(inner, self.count_after("]x")?));
        }
        let (first, hosts, each) = match self.eat("(") {
            Some(()) => {
                (self.number()?, self.count_after(",")?, self.count_after(",").filter(|_| self.eat(")").is_some())?)
            }
            None => (self.number()?, 1, 1),
        };
        self.highest = self.highest.max(u64::from(first) + u64::from(hosts) - 1);
        Some(Item::Block { first, hosts, each })
    }

    fn eat(&mut self, token: &str) -> Option<()> {
        self.rest = self.rest.strip_prefix(token)?;
        Some(())
    }

    fn count_after(&mut self, token: &str) -> Option<u32> {
        self.eat(token)?;
        if self.rest.starts_with('0') { None } else { self.number() }
    }

    fn number(&mut self) -> Option<u32> {
        let rest = self.rest.trim_start_matches(|c: char| c.is_ascii_digit());
        let number = self.rest[..self.rest.len() - rest.len()].parse().ok()?;
        self.rest = rest;
        Some(number)
    }
}
