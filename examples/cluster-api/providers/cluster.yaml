# Workers from Cluster API's kubeadm and OpenStack providers, for a control plane that is hosted elsewhere. Fill in the
# endpoint, the network, the image and the flavors, and create two Secrets:
#   clouds    with the key clouds.yaml
#   hosted-ca   with the keys tls.crt and tls.key of the cluster's CA, and the label cluster.x-k8s.io/cluster-name=hosted
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: hosted
spec:
  infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: OpenStackCluster, name: hosted}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: OpenStackCluster
metadata:
  name: hosted
spec:
  identityRef: {name: clouds, cloudName: openstack}
  controlPlaneEndpoint: {host: api.example.com, port: 6443}
  network: {filter: {name: nodes}}
  disableAPIServerFloatingIP: true
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: OpenStackMachineTemplate
metadata:
  name: small
spec:
  template:
    spec:
      flavor: m1.small
      image: {filter: {name: node-image}}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: OpenStackMachineTemplate
metadata:
  name: large
spec:
  template:
    spec:
      flavor: m1.large
      image: {filter: {name: node-image}}
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: join
spec:
  template:
    spec:
      joinConfiguration:
        nodeRegistration:
          name: "{{ local_hostname }}"
          kubeletExtraArgs:
            - {name: provider-id, value: "openstack:///{{ instance_id }}"}
---
# Two machines that are always there.
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineDeployment
metadata:
  name: system
spec:
  clusterName: hosted
  replicas: 2
  selector:
    matchLabels: {}
  template:
    spec:
      clusterName: hosted
      version: v1.34.3
      bootstrap:
        configRef: {apiGroup: bootstrap.cluster.x-k8s.io, kind: KubeadmConfigTemplate, name: join}
      infrastructureRef: {apiGroup: infrastructure.cluster.x-k8s.io, kind: OpenStackMachineTemplate, name: small}
---
# Further machines, of either size, for the pods that find no room. The OpenStack provider reports the templates'
# capacity only with its feature gate AutoScaleFromZero.
apiVersion: machinist.dev/v1alpha1
kind: NodeClass
metadata:
  name: default
spec:
  clusterAPI:
    clusterRef: {name: hosted}
    version: v1.34.3
    bootstrapRef: {apiGroup: bootstrap.cluster.x-k8s.io, kind: KubeadmConfigTemplate, name: join}
    infrastructureRefs:
      - {apiGroup: infrastructure.cluster.x-k8s.io, kind: OpenStackMachineTemplate, name: small}
      - {apiGroup: infrastructure.cluster.x-k8s.io, kind: OpenStackMachineTemplate, name: large}
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: default
spec:
  template:
    spec:
      nodeClassRef: {group: machinist.dev, kind: NodeClass, name: default}
      requirements: []
  limits:
    cpu: 100
