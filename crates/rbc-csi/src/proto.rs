//! The messages of CSI. They are public for tests that play the kubelet.

tonic::include_proto!("csi.v1");
