# Untried: no node has been booted from this example.
# Talos takes its whole machine configuration as user data, so this is a patch for your cluster's worker.yaml:
#
#   talosctl machineconfig patch worker.yaml --patch @talos-patch.yaml
#
# That file has the cluster's own tokens, so a machine gets none of its own. A cloud-controller-manager has to set each
# Node's provider ID. Repeat a NodeClass's spec.kubelet under machine.kubelet.extraConfig.
machine:
  kubelet:
    extraArgs:
      cloud-provider: external
      node-labels: "<<NODE_LABELS>>"
      register-with-taints: "<<NODE_TAINTS>>"
  network:
    hostname: "<<MACHINE_NAME>>"
