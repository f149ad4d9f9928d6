//! Who can reach a program through a forwarder on another host.
