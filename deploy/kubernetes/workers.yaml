apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace-worker
spec:
  progressDeadlineSeconds: 3600  # a large model's first download
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}  # with no spare GPU, make these 0 and 1
  selector:
    matchLabels: {app: headrace-worker}
  template:
    metadata:
      labels: {app: headrace-worker}
    spec:
      terminationGracePeriodSeconds: 15  # its jobs are handed over at once
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: worker
          image: headrace-gpu
          args:
            - worker
            - $(MODEL)
            - --connect=tcp://headrace-front:8001
            - --link-key=/etc/headrace/worker.key
            - --host=0.0.0.0
            - --port=8000
            - --log-format=json
          envFrom:
            - configMapRef: {name: headrace}
            - secretRef: {name: hugging-face, optional: true}  # HF_TOKEN, for a gated model
          ports:
            - {name: probes, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: probes}
          # It answers while the model loads. The worker replaces a stuck engine by itself.
          livenessProbe:
            httpGet: {path: /live, port: probes}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {nvidia.com/gpu: "1"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /var/lib/headrace}
            - {name: link-key, mountPath: /etc/headrace, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
        - name: link-key
          secret: {secretName: headrace-link-keys, items: [{key: worker.key, path: worker.key}]}
