# One run on GKE, over two v6e slices of 16 chips. After a preemption or a failure all its pods start again, and resume.
#
#   kubectl create serviceaccount rlhfjax
#   kubectl create secret generic rlhfjax --from-env-file=secrets.env    # HF_TOKEN=..., WANDB_API_KEY=...
#   kubectl apply -f scripts/pods/jobset.yaml
#
# The cluster needs the JobSet controller, and a node pool for each slice, with Workload Identity Federation. Replace
# IMAGE with one that has `pip install ".[tpu,gcs,math]"` and your reward's file, and BUCKET with one on which the
# Kubernetes service account has roles/storage.objectUser.
#
# The pods stay off the host's network, where they would act as the node's account and not as this one.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: rlhfjax
  annotations:
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  failurePolicy:
    # After a kill, the run folder's lease takes 90 s to lapse, so a few restarts may be refused.
    maxRestarts: 100
  replicatedJobs:
    - name: slice
      replicas: 2 # slices
      template:
        spec:
          completionMode: Indexed
          parallelism: 4 # hosts of a slice, with four chips each
          completions: 4
          backoffLimit: 0 # one host's failure restarts all
          template:
            spec:
              serviceAccountName: rlhfjax
              restartPolicy: Never
              terminationGracePeriodSeconds: 600 # SIGTERM finishes the step and saves
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
                cloud.google.com/gke-tpu-topology: 4x4
              containers:
                - name: rlhfjax
                  image: IMAGE
                  command: [rlhfjax] # no shell, which would keep SIGTERM to itself
                  args:
                    - grpo
                    - --model=gs://BUCKET/models/llama-3-8b
                    - --data=gs://BUCKET/data/problems.jsonl
                    - --reward=math
                    - --out=gs://BUCKET/runs/first
                    - --mesh=fsdp=4,tensor=4 # the data axis spans the slices
                    - --batch-size=256
                    - --microbatch-size=32
                    - --max-prompt-tokens=512
                    - --max-new-tokens=1024
                    - --remat
                    - --distributed
                  envFrom:
                    - secretRef: { name: rlhfjax, optional: true }
                  ports:
                    - containerPort: 8471 # between the hosts of a slice
                    - containerPort: 8080 # between slices
                  securityContext:
                    privileged: true
                  resources:
                    limits:
                      google.com/tpu: 4
