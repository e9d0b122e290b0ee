//! The ranks' standard streams: [`Input`] feeds their stdin, and [`Output`] collects their stdout and stderr.

mod input;
mod lines;
mod output;
mod pipe;
mod recent;
mod terminal;

pub use input::Input;
pub use output::Output;
pub use terminal::pager_variables;
