{
  global: fbn_private_step;
  local: *;
};
