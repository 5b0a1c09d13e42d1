//! The shipped client and server, with the test as the host between them.

mod attacks;
mod campaigns;
mod lab;
mod limits;
