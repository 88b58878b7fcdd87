//! The gRPC status codes that Levee sends or acts on.

pub const INVALID_ARGUMENT: u16 = 3;
pub const NOT_FOUND: u16 = 5;
pub const PERMISSION_DENIED: u16 = 7;
pub const RESOURCE_EXHAUSTED: u16 = 8;
pub const UNIMPLEMENTED: u16 = 12;
pub const UNAVAILABLE: u16 = 14;
pub const UNAUTHENTICATED: u16 = 16;
