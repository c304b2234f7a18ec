//! libfabric's types, and a loader for the system's library.
