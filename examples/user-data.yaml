# A class whose VMs join with kubeadm. Each VM gets its own name and its own bootstrap token.
# Put in your API server's address and the hash that `kubeadm token create --print-join-command` prints.
apiVersion: v1
kind: Secret
metadata:
  name: kubeadm
stringData:
  userData: |
    #cloud-config
    runcmd:
      - - kubeadm
        - join
        - API_ENDPOINT
        - --discovery-token-ca-cert-hash=CA_HASH
        - --token=<<BOOTSTRAP_TOKEN>>
        - --node-name=<<MACHINE_NAME>>
---
apiVersion: machine.sapcloud.io/v1alpha1
kind: MachineClass
metadata:
  name: kubeadm
provider: sim
providerSpec: {}
secretRef:
  name: kubeadm
