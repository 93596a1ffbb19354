# Three machines of the class `small` in ../classes.yaml, as a Cluster API MachineDeployment. It needs no Cluster.
apiVersion: machine.sapcloud.io/v1alpha1
kind: MachineTemplate
metadata:
  name: small
template:
  spec:
    class:
      kind: MachineClass
      name: small
    nodeTemplate:
      metadata:
        labels:
          pool: workers
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineDeployment
metadata:
  name: workers
spec:
  clusterName: main
  replicas: 3
  selector: {}
  template:
    spec:
      clusterName: main
      failureDomain: zone-b
      bootstrap: {}
      infrastructureRef:
        apiGroup: machine.sapcloud.io
        kind: MachineTemplate
        name: small
---
# Without a check, no Machine is replaced for its health.
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineHealthCheck
metadata:
  name: workers
spec:
  clusterName: main
  selector:
    matchLabels:
      cluster.x-k8s.io/deployment-name: workers
  checks:
    unhealthyNodeConditions:
      - {type: Ready, status: "False", timeoutSeconds: 300}
      - {type: Ready, status: Unknown, timeoutSeconds: 300}
