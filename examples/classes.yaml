# Two kinds of VM in the simulated cloud. The manager needs `--driver sim=ADDRESS` for them.
apiVersion: machine.sapcloud.io/v1alpha1
kind: MachineClass
metadata:
  name: small
provider: sim
providerSpec:
  instanceType: m-4
  zone: zone-a
  bootTime: 2s
---
apiVersion: machine.sapcloud.io/v1alpha1
kind: MachineClass
metadata:
  name: large
provider: sim
providerSpec:
  instanceType: m-8
  zone: zone-a
  bootTime: 2s
