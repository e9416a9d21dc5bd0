-- Every operation of the store in Redis, as one script so that each is atomic.
-- ARGV has the format, the operation's name, and its arguments.

local prefix = "inference:store:"
local FORMAT, AGES, SIZES = prefix .. "format", prefix .. "ages", prefix .. "sizes"
local JOBS, LEASES, RUNNERS = prefix .. "jobs", prefix .. "leases", prefix .. "runners"
local HOURS, DRAINS = prefix .. "hours", prefix .. "drains"
local function response(id) return prefix .. "response:" .. id end
local function journal(id) return prefix .. "journal:" .. id end
local function events(id) return prefix .. "events:" .. id end
local function usage(hour) return prefix .. "usage:" .. hour end
local function tallies(step, start) return prefix .. "tallies:" .. step .. ":" .. start end

local call = redis.call
local operations = {}

local function now()
  local time = call("TIME")
  return time[1] + time[2] / 1e6
end

local function lease(id, runner, seconds)
  call("HSET", RUNNERS, id, runner)
  call("ZADD", LEASES, now() + seconds, id)
end

local function grow(id, owner, size)
  if size ~= 0 then
    call("HINCRBY", response(id), "size", size)
    if call("HINCRBY", SIZES, owner, size) == 0 then call("HDEL", SIZES, owner) end
  end
end

-- The name of the limit that so many more bytes would pass, if any.
local function lack_of_space(owner, size, per_key, in_all)
  if size + (call("HGET", SIZES, owner) or 0) > tonumber(per_key) then return "bytes_per_key" end
  for _, each in ipairs(call("HVALS", SIZES)) do size = size + each end
  if size > tonumber(in_all) then return "bytes_in_all" end
  -- A full Redis would cut the coordinators off from each other.
  local memory = redis.pcall("INFO", "memory")
  if type(memory) == "string" then
    local most = tonumber(memory:match("\nmaxmemory:(%d+)") or 0)
    if most > 0 and tonumber(memory:match("used_memory:(%d+)")) > most / 2 then return "memory" end
  end
end

local function lack_of_jobs(owner, per_key, in_all)
  local owners, own = call("HVALS", JOBS), 0
  for _, each in ipairs(owners) do
    if each == owner then own = own + 1 end
  end
  if own >= tonumber(per_key) then return "jobs_per_key" end
  if #owners >= tonumber(in_all) then return "jobs_in_all" end
end

local function write(id, entry, new_events)
  call("RPUSH", journal(id), entry)
  call("HINCRBY", response(id), "journal_size", #entry)
  for _, event in ipairs(cmsgpack.unpack(new_events)) do call("RPUSH", events(id), event) end
end

local function end_job(id)
  call("DEL", journal(id))
  call("HDEL", JOBS, id)
  call("HDEL", RUNNERS, id)
  call("ZREM", LEASES, id)
end

function operations.put(bytes_per_key, bytes_in_all, jobs_per_key, jobs_in_all, size,
                        id, owner, created_at, previous_id, input, output, body,
                        runner, seconds, entry, new_events)
  local limit = runner and lack_of_jobs(owner, jobs_per_key, jobs_in_all)
    or lack_of_space(owner, tonumber(size), bytes_per_key, bytes_in_all)
  if limit then return limit end
  call("SET", FORMAT, ARGV[1])
  call("HSET", response(id), "owner", owner, "created_at", created_at, "previous_id", previous_id,
       "input", input, "output", output, "body", body)
  call("ZADD", AGES, created_at, id)
  grow(id, owner, tonumber(size))
  if runner then
    call("HSET", JOBS, id, owner)
    lease(id, runner, seconds)
    write(id, entry, new_events)
  end
end

function operations.get(id)
  return call("HMGET", response(id), "owner", "created_at", "previous_id", "input", "output", "body")
end

function operations.chain(id)
  local turns = {}
  while id ~= "" do
    local turn = call("HMGET", response(id), "previous_id", "created_at", "input", "output")
    if not turn[1] then return nil end
    id, turns[#turns + 1] = turn[1], turn
  end
  return turns
end

function operations.delete(id)
  local owner, size = unpack(call("HMGET", response(id), "owner", "size"))
  call("ZREM", AGES, id)  -- First, as a full Redis runs only a script that begins by freeing.
  if owner then grow(id, owner, -(size or 0)) end
  call("DEL", response(id), events(id))
  end_job(id)
end

function operations.expire(before, most)
  local ids = call("ZRANGEBYSCORE", AGES, "-inf", "(" .. before, "LIMIT", 0, most)
  for _, id in ipairs(ids) do operations.delete(id) end
  return #ids
end

function operations.claim(runner, seconds)
  local leases, time, own = call("ZRANGE", LEASES, 0, -1, "WITHSCORES"), now(), {}
  for at = 1, #leases, 2 do
    local id = leases[at]
    if tonumber(leases[at + 1]) < time or call("HGET", RUNNERS, id) == runner then
      lease(id, runner, seconds)
      own[#own + 1] = id
    end
  end
  return own
end

function operations.seize(id, runner, seconds)
  if call("HEXISTS", JOBS, id) == 1 then lease(id, runner, seconds) end
end

function operations.release(runner)
  for _, id in ipairs(call("HKEYS", JOBS)) do
    if call("HGET", RUNNERS, id) == runner then lease(id, "", -1) end
  end
end

function operations.journal(id)
  return call("LRANGE", journal(id), 0, -1)
end

function operations.append(bytes_per_key, bytes_in_all, size,
                           id, runner, position, entry, new_events, body, output)
  if call("HGET", RUNNERS, id) ~= runner or call("LLEN", journal(id)) ~= tonumber(position) then
    return 0
  end
  local owner, growth = call("HGET", JOBS, id), tonumber(size)
  if body ~= "" then growth = growth - call("HSTRLEN", response(id), "body") end
  local limit = output == "" and lack_of_space(owner, growth, bytes_per_key, bytes_in_all)
  if limit then return limit end
  write(id, entry, new_events)
  if body ~= "" then call("HSET", response(id), "body", body) end
  if output ~= "" then
    call("HSET", response(id), "output", output)
    growth = growth - call("HGET", response(id), "journal_size")
    end_job(id)
  end
  grow(id, owner, growth)
  return 1
end

function operations.events(id, first, last)
  local found = call("LRANGE", events(id), first, last)
  if #found > 0 or call("HEXISTS", JOBS, id) == 1 then return found end
end

function operations.add_usage(counts)
  call("SET", FORMAT, ARGV[1])
  for _, each in ipairs(cmsgpack.unpack(counts)) do
    local hour, field, count = unpack(each)
    call("ZADD", HOURS, hour, hour)
    call("HINCRBY", usage(hour), field, count)
  end
end

function operations.usage(since, before)
  local hours = {}
  for at, hour in ipairs(call("ZRANGEBYSCORE", HOURS, since, "(" .. before)) do
    hours[at] = { hour, call("HGETALL", usage(hour)) }
  end
  return hours
end

function operations.add_tallies(amounts, periods)
  for _, each in ipairs(cmsgpack.unpack(amounts)) do
    local step, start, field, amount = unpack(each)
    call("HINCRBY", tallies(step, start), field, amount)
    call("EXPIREAT", tallies(step, start), start + periods * step)
  end
end

function operations.tallies(step, first, last)
  local periods = {}
  for start = tonumber(first), tonumber(last), tonumber(step) do
    table.insert(periods, { start, call("HGETALL", tallies(step, start)) })
  end
  return periods
end

function operations.set_drained(name, is_drained)
  call("SET", FORMAT, ARGV[1])
  call(is_drained == "1" and "SADD" or "SREM", DRAINS, name)
end

function operations.drained()
  return call("SMEMBERS", DRAINS)
end

local format = tonumber(call("GET", FORMAT) or 0)
if format > tonumber(ARGV[1]) then return { format } end
return { 0, operations[ARGV[2]](unpack(ARGV, 3)) or false }
