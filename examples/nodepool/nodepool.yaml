# Launches machines of the MachineClass `small` for the pods that tolerate its taint, choosing the type and the zone
# itself, and gives them back when the pods have gone.
apiVersion: machinist.dev/v1alpha1
kind: NodeClass
metadata:
  name: batch
spec:
  machineClassRef:
    name: small
  kubelet:
    kubeReserved: {cpu: 200m, memory: 500Mi}
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: batch
spec:
  template:
    metadata:
      labels:
        pool: batch
    spec:
      nodeClassRef: {group: machinist.dev, kind: NodeClass, name: batch}
      requirements:
        - {key: karpenter.sh/capacity-type, operator: In, values: [on-demand]}
      taints:
        - {key: batch, effect: NoSchedule}
  disruption:
    budgets:
      - nodes: 100%
  limits:
    cpu: 200
