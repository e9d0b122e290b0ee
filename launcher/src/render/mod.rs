//! Turns typed values into what users read: sentences for the console, and JSON.

pub mod advice;
pub mod exit_codes;
pub mod json;
pub mod notice;
pub mod report;
#[cfg(test)]
pub mod samples;
pub mod words;
