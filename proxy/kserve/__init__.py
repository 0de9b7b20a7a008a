"""The KServe v2 gRPC front end. It needs the `grpc` extra."""
