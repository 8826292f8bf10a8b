"""The containers of a Kubernetes node, through containerd's Node Resource Interface (NRI)."""
