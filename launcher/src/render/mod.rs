//! Turns typed values into what users read: sentences for the console, and JSON.

pub mod account;
mod advice;
mod backtrace;
pub mod check;
pub mod debugger;
pub mod doctor;
pub mod exit_codes;
mod failure;
pub mod html;
pub mod json;
pub mod memory;
pub mod notice;
mod obstacle;
pub mod report;
#[cfg(test)]
pub mod samples;
pub mod stacks;
pub mod summary;
pub mod top;
pub mod tree;
mod verdict;
pub mod words;
