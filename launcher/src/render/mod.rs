//! Turns typed values into what users read: sentences for the console, and JSON.

pub mod advice;
mod backtrace;
pub mod debugger;
pub mod doctor;
pub mod exit_codes;
pub mod json;
pub mod missing_library;
pub mod notice;
pub mod report;
#[cfg(test)]
pub mod samples;
pub mod stacks;
pub mod tree;
mod verdict;
pub mod words;
