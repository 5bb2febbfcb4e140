# Loads a model's head at start, under the name "head". You provide the claim warpline-weights, with
# the files of a Hugging Face model folder at its top.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: warpline}
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --preload=$(PRELOAD)
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: PRELOAD, value: "head=/weights"}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: weights, mountPath: /weights, readOnly: true}
      - op: add
        path: /spec/template/spec/volumes/-
        value:
          name: weights
          persistentVolumeClaim: {claimName: warpline-weights, readOnly: true}
