//! What the `mio` tokens of the launcher's and the proxy's loops stand for.

use mio::Token;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Signals,
    /// Another thread has news.
    Waker,
    Parent,
    /// The index is the child's node id.
    Child,
    Connector,
    /// The launcher's control socket and all its clients.
    Control,
    /// The index is a rank's slot, doubled, plus one for stderr.
    Output,
    /// For these, the index is a rank's slot.
    Input,
    Pmi,
    /// The end of an MPI program that runs under a wrapper.
    Program,
    /// The index is a world.
    PmiPort,
    /// The PMIx port, and the connections to it that have not been identified.
    Pmix,
    /// The socket on which a rank calls when it is about to crash.
    Crash,
}

impl Source {
    const ALL: &[Self] = &[
        Self::Signals,
        Self::Waker,
        Self::Parent,
        Self::Child,
        Self::Connector,
        Self::Control,
        Self::Output,
        Self::Input,
        Self::PmiPort,
        Self::Pmi,
        Self::Pmix,
        Self::Program,
        Self::Crash,
    ];

    pub const fn token(self, index: usize) -> Token {
        Token(index << 8 | self as usize)
    }

    pub fn of(Token(token): Token) -> (Self, usize) {
        let source = Self::ALL.iter().find(|&&source| source as usize == token & 0xff);
        (*source.expect("every token is made from a listed source"), token >> 8)
    }
}
