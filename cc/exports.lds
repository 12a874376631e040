{
  global: fbn_*;
  local: *;
};
