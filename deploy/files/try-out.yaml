apiVersion: machine.sapcloud.io/v1alpha1
kind: MachineClass
metadata: {name: try-out}
provider: sim
providerSpec: {bootTime: 2s}
---
apiVersion: machinist.dev/v1alpha1
kind: NodeClass
metadata: {name: try-out}
spec:
  machineClassRef: {name: try-out}
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: try-out}
spec:
  replicas: 3
  template:
    spec:
      nodeClassRef: {group: machinist.dev, kind: NodeClass, name: try-out}
      requirements: [{key: node.kubernetes.io/instance-type, operator: In, values: [m-4]}]
      taints: [{key: machinist/simulated, effect: NoSchedule}]
