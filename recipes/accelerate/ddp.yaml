# Two data-parallel processes, on GPUs or, where there are none, on the CPU. Change the count with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
