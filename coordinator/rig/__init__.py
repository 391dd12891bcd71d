"""A test rig: real etcd, kube-apiserver and MinIO on loopback, for the demo, the tests and the benchmarks.

Start with `cluster.Rig`, which starts them all and makes coordinators that use them. Each server is a
`process.Server`, which can be stopped, killed and frozen. `binaries` and `etcd_builds` provide the programs.
`tour` is what `coordinator demo` runs, and `container` is what the services of compose.yaml run.
"""
