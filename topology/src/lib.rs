//! Finds a host's packages and NICs, and places ranks on them.
