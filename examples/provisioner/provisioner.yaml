# Launches machines of the class `small` for the pods that tolerate its taint, choosing the type and the zone itself,
# and gives them back when the pods have gone.
apiVersion: karpenter.sh/v1alpha5
kind: Provisioner
metadata:
  name: batch
  annotations:
    machinist/disruption-budget: 100%
spec:
  consolidation:
    enabled: true
  providerRef:
    name: small
  labels:
    pool: batch
  taints:
    - {key: batch, effect: NoSchedule}
  kubeletConfiguration:
    kubeReserved: {cpu: 200m, memory: 500Mi}
  limits:
    resources: {cpu: 200}
