def backward(loss):
    pass
