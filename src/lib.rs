//! railcast
