# Fashion-MNIST at the settings of the MNIST benchmark: BadNets against FilterFL.
common_args: {training_type: simulation, random_seed: 0}
comm_args: {backend: sp}
data_args: {dataset: fashion_mnist, data_cache_dir: ./data, partition_method: hetero, partition_alpha: 0.5}
model_args: {model: cnn}
train_args:
  federated_optimizer: FedAvg
  client_num_in_total: 100
  client_num_per_round: 10
  comm_round: 100
  epochs: 2
  batch_size: 64
  client_optimizer: sgd
  learning_rate: 0.02
  lr_decay: 0.998
  momentum: 0.9
  weight_decay: 0.0005
validation_args: {frequency_of_the_test: 5}
device_args: {using_gpu: auto}
# Each attack brings its own poison rate, epochs and learning rate; BadNets has 0.3, 6 and 0.01.
attack_args: {enable_attack: true, attack_type: badnets, attack_target: 7, attack_malicious_fraction: 0.1}
defense_args: {enable_defense: true, defense_type: filterfl}
