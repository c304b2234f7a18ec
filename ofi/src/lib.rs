//! A safe layer over libfabric's reliable datagram endpoints.
