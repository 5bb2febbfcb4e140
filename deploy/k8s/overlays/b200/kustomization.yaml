# B200 and B300. The family label, blackwell, would also match consumer cards.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
components: [../../components/gpu]
patches:
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: warpline, namespace: warpline}
      spec:
        template:
          spec:
            nodeSelector:
              nvidia.com/gpu.compute.major: "10"
            containers:
              - name: server
                env: [{name: MAX_WEIGHTS_BYTES, value: 128GiB}]
