# Tiny-ImageNet with ResNet-18 at the paper's settings: BadNets against FilterFL, 2,000 rounds, for a GPU.
# The paper gives no local training recipe; this is the one in its authors' code for CIFAR-10.
data_args: {dataset: tiny_imagenet, data_cache_dir: ./data, partition_method: hetero, partition_alpha: 0.5}
model_args: {model: resnet18}
train_args:
  client_num_in_total: 100
  client_num_per_round: 10
  comm_round: 2000
  epochs: 2
  batch_size: 128
  learning_rate: 0.01
  lr_decay: 0.998
  momentum: 0.9
  weight_decay: 0.0005
validation_args: {frequency_of_the_test: 10}
attack_args:
  attack_type: badnets
  attack_target: 0
  attack_malicious_fraction: 0.1
  attack_poison_rate: 0.3
  attack_epochs: 6
  attack_learning_rate: 0.005
defense_args: {defense_type: filterfl}
