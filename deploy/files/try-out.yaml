apiVersion: machine.sapcloud.io/v1alpha1
kind: MachineClass
metadata: {name: try-out-small}
provider: sim
providerSpec: {instanceType: m-4, bootTime: 2s}
---
apiVersion: machine.sapcloud.io/v1alpha1
kind: MachineClass
metadata: {name: try-out-large}
provider: sim
providerSpec: {instanceType: m-8, bootTime: 2s}
---
apiVersion: machine.sapcloud.io/v1alpha1
kind: MachineDeployment
metadata: {name: try-out}
spec:
  replicas: 3
  selector:
    matchLabels: {name: try-out}
  template:
    metadata:
      labels: {name: try-out}
    spec:
      class: {kind: MachineClass, name: try-out-small}
      nodeTemplate:
        spec:
          taints: [{key: machinist/simulated, effect: NoSchedule}]
